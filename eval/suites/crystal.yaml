# The 25 data sets of Crystal (Liu et al., arXiv 2310.04921), by the names that its cluster job
# trains on. None is shipped: push each one's dev set, in UnifiedQA's format, to its path.
# The authors' code also lists RiddleSense, which we take to be the one that the paper leaves out.
data:
  # Seen in training.
  - {name: openbookqa, path: "s3://data/unifiedqa/openbookqa/dev.tsv"}
  - {name: arc_easy, path: "s3://data/unifiedqa/arc_easy/dev.tsv"}
  - {name: arc_hard, path: "s3://data/unifiedqa/arc_hard/dev.tsv"}
  - {name: ai2_science_elementary, path: "s3://data/unifiedqa/ai2_science_elementary/dev.tsv"}
  - {name: ai2_science_middle, path: "s3://data/unifiedqa/ai2_science_middle/dev.tsv"}
  - {name: commonsenseqa, path: "s3://data/unifiedqa/commonsenseqa/dev.tsv"}
  - {name: qasc, path: "s3://data/unifiedqa/qasc/dev.tsv"}
  - {name: piqa, path: "s3://data/unifiedqa/piqa/dev.tsv"}
  - {name: social_iqa, path: "s3://data/unifiedqa/social_iqa/dev.tsv"}
  - {name: winogrande_xl, path: "s3://data/unifiedqa/winogrande_xl/dev.tsv"}
  # Unseen.
  - {name: com2sense, path: "s3://data/unifiedqa/com2sense/dev.tsv"}
  - {name: sciq, path: "s3://data/unifiedqa/sciq/dev.tsv"}
  - {name: quarel, path: "s3://data/unifiedqa/quarel/dev.tsv"}
  - {name: quartz, path: "s3://data/unifiedqa/quartz/dev.tsv"}
  - {name: cycic, path: "s3://data/unifiedqa/cycic/dev.tsv"}
  - {name: comve, path: "s3://data/unifiedqa/comve/dev.tsv"}
  - {name: wsc, path: "s3://data/unifiedqa/wsc/dev.tsv"}
  - {name: copa, path: "s3://data/unifiedqa/copa/dev.tsv"}
  - {name: numersense, path: "s3://data/unifiedqa/numersense/dev.tsv"}
  - {name: prost, path: "s3://data/unifiedqa/prost/dev.tsv"}
  - {name: swag, path: "s3://data/unifiedqa/swag/dev.tsv"}
  - {name: hellaswag, path: "s3://data/unifiedqa/hellaswag/dev.tsv"}
  - {name: codah, path: "s3://data/unifiedqa/codah/dev.tsv"}
  - {name: story_cloze, path: "s3://data/unifiedqa/story_cloze/dev.tsv"}
  - {name: alpha_nli, path: "s3://data/unifiedqa/alpha_nli/dev.tsv"}
