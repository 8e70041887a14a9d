// Includes NCCL's own header, so that the compiler checks each replacement against its declaration.
#pragma once

// nccl.h includes CUDA's small floating-point types. They need a header that the wheels lack, and nothing here uses them.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <nccl.h>
