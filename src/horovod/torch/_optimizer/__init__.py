"""What DistributedOptimizer does around the optimizer's own step."""

from horovod.torch._optimizer import arguments
from horovod.torch._optimizer.arguments import parameters_of
from horovod.torch._optimizer.local_steppers import AdasumStepper, LocalSgdStepper, has_local_state
from horovod.torch._optimizer.pending import unused_gradients
from horovod.torch._optimizer.placeholders import add_placeholders, drop_placeholders
from horovod.torch._optimizer.state_dict import (
    complete_state_dict,
    load_exactly,
    parameter_keys,
    without_parameter_state,
)
from horovod.torch._optimizer.stepper import (
    Closure,
    GradientStepper,
    StepFunction,
    Stepper,
    grad_scalers,
    precision_of,
    scaler_of,
)
from horovod.torch._optimizer.wrappers import inner_optimizers, takes_hooks
