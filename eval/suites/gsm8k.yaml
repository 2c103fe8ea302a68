# GSM8K's test set (Cobbe et al., arXiv 2110.14168), sampled as in the ReFIne paper.
data: {path: "hf://openai/gsm8k:main:test", name: gsm8k}
audit:
  samples: 10
  max_tokens: 31744
  # These ask only that the accuracy can be believed.
  gates: [unscored_rate<=0.02, no_answer_rate<=0.1]
