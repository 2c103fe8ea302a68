# GPQA-Diamond, as multiple choice, sampled as in the ReFIne paper.
# The data set is gated: accept its terms on the hub, and set HF_TOKEN.
data: {path: "hf://Idavidrein/gpqa:gpqa_diamond:train", name: gpqa_diamond}
audit:
  samples: 10
  max_tokens: 31744
  # These ask only that the accuracy can be believed.
  gates: [unscored_rate<=0.03, no_answer_rate<=0.1]
