defaults:
  - /server_teacher_defaults@_here_
  - _self_

kind: server
