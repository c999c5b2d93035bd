defaults:
  - /local_teacher_defaults@_here_
  - _self_

kind: local
