# The 500-problem split of MATH (Hendrycks et al., arXiv 2103.03874), sampled as in the ReFIne paper.
data: {path: "hf://HuggingFaceH4/MATH-500::test", name: math500}
audit:
  samples: 10
  max_tokens: 31744
  group_by: level
  # These ask only that the accuracy can be believed.
  gates: [unscored_rate<=0.03, no_answer_rate<=0.1]
