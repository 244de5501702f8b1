# `tools/protos.py` runs buf on a built image, so that checks need no schema registry.
version: v2
modules:
  - path: protos
deps:
  - buf.build/bufbuild/protovalidate
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_ENUM
breaking:
  use:
    - FILE
