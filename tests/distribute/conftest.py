from tf_optim._base import front_ends

collect_ignore = [] if front_ends.has_keras3() else ["test_backup.py", "test_fit.py"]
