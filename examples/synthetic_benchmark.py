"""Train a ResNet on one batch of random images, and print the images per second.

horovodrun -np 2 python examples/synthetic_benchmark.py --amp
horovodrun -np 2 python examples/synthetic_benchmark.py --model resnet18 --batch-size 8 --fp16-allreduce
"""

import argparse
import statistics
import time

import torch
from torch import nn

import horovod.torch as hvd

CLASSES = 1000
# He et al., "Deep Residual Learning for Image Recognition": the blocks in each stage, and whether they narrow.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [convolution(inputs, width, 1), nn.ReLU(), convolution(width, width, 3, stride)]
        else:
            layers = [convolution(inputs, width, 3, stride)]
        self.residual = nn.Sequential(*layers, nn.ReLU(), convolution(width, self.outputs, 1 if bottleneck else 3))
        self.shortcut = nn.Identity() if inputs == self.outputs else convolution(inputs, self.outputs, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.residual(images) + self.shortcut(images))


def build_model(name: str, width: int = 64) -> nn.Module:
    depths, bottleneck = RESNETS[name]
    layers, channels = [convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for position in range(depth):
            block = Block(channels, width * 2**stage, 2 if stage and not position else 1, bottleneck)
            layers.append(block)
            channels = block.outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=RESNETS, default="resnet50")
    parser.add_argument("--width", type=int, default=64, help="channels in the first stage")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=32, help="images on each rank")
    parser.add_argument("--num-warmup-batches", type=int, default=10)
    parser.add_argument("--num-batches-per-iter", type=int, default=10)
    parser.add_argument("--num-iters", type=int, default=10)
    parser.add_argument("--fp16-allreduce", action="store_true", help="send gradients as float16")
    parser.add_argument("--amp", action="store_true", help="compute in float16, with loss scaling; slow on most CPUs")
    parser.add_argument("--no-cuda", action="store_true")
    args = parser.parse_args()
    if min(args.num_batches_per_iter, args.num_iters) < 1:
        parser.error("--num-batches-per-iter and --num-iters must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    hvd.init()
    device = "cuda" if torch.cuda.is_available() and not args.no_cuda else "cpu"
    if device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
        torch.backends.cudnn.benchmark = True

    torch.manual_seed(hvd.rank())
    model = build_model(args.model, args.width).to(device)
    images = torch.randn(args.batch_size, 3, args.image_size, args.image_size, device=device)
    labels = torch.randint(CLASSES, (args.batch_size,), device=device)

    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01),
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    # From the default scale, the first steps overflow and are skipped, which would flatter the timing.
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=args.amp)
    losses = []

    def train(batches: int) -> None:
        for _ in range(batches):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16, enabled=args.amp):
                loss = nn.functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.detach())
        if device == "cuda":
            torch.cuda.synchronize()

    if hvd.rank() == 0:
        caution = ", which can take minutes on the CPU" if device == "cpu" else ""
        print(f"warming up with {args.num_warmup_batches} batches{caution}", flush=True)
    train(args.num_warmup_batches)
    rates = []
    for iteration in range(1, args.num_iters + 1):
        start = time.perf_counter()
        train(args.num_batches_per_iter)
        seconds = time.perf_counter() - start
        rates.append(args.batch_size * args.num_batches_per_iter / seconds)
        if hvd.rank() == 0:
            print(f"iteration {iteration} of {args.num_iters} took {seconds:.1f} s", flush=True)
    totals = hvd.allreduce(torch.tensor(rates), name="rates", op=hvd.Sum).tolist()
    if hvd.rank() == 0:
        print(f"{args.model}, {hvd.size()} ranks on {device}, loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print(f"{statistics.median(totals):.1f} images per second (from {min(totals):.1f} to {max(totals):.1f})")


if __name__ == "__main__":
    main()
