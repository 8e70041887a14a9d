"""The names under which format 1 pickled an optimizer's options. They exist only so that such files still load."""


class Policy:
    """Unpickling gives it the attributes that `horovod.torch.optimizer._restore` reads."""


Guards = dict
