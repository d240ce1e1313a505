from tf_optim._base import front_ends

collect_ignore_glob = [] if front_ends.has_keras3() else ["*"]
