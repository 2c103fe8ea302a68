# The 30 problems of AIME 2024, sampled as in the ReFIne paper.
data: {path: "hf://HuggingFaceH4/aime_2024::train", name: aime2024}
audit:
  samples: 10
  max_tokens: 31744
  # These ask only that the accuracy can be believed. On 30 problems, even 0 reaches up to 0.114.
  gates: [unscored_rate<=0.15, no_answer_rate<=0.3]
