defaults:
  - /function_teacher_defaults@_here_
  - _self_

kind: function
