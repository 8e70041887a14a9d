"""What DistributedOptimizer does around the optimizer's own step."""

from horovod.torch._optimizer import arguments
from horovod.torch._optimizer.arguments import parameters_of
from horovod.torch._optimizer.local_steppers import AdasumStepper, LocalSgdStepper
from horovod.torch._optimizer.placeholders import add_placeholders, drop_placeholders
from horovod.torch._optimizer.plain_optimizers import has_made_distributed_optimizer
from horovod.torch._optimizer.state_dict import load_exactly
from horovod.torch._optimizer.stepper import Closure, GradientStepper, StepFunction, Stepper, precision_of
