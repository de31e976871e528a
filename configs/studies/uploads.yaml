# Accuracy against the bytes that clients send up (docs/privacy.md).
title: Compressed uploads
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 5
methods:
  FedDynST: {}
vary:
  upload:
    whole: {}
    8 bits: {upload.bits: 8}
    4 bits: {upload.bits: 4}
    1 bit: {upload.bits: 1}
    a tenth: {upload.keep: 0.1}
    a tenth in 4 bits: {upload.keep: 0.1, upload.bits: 4}
    a hundredth in 4 bits: {upload.keep: 0.01, upload.bits: 4}
