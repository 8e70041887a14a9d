#include "nccl_reductions.h"

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Half.h>

#include <mutex>
#include <span>
#include <stdexcept>

namespace simgpu {
namespace {

std::mutex factors_mutex;
auto& factors = *new std::map<ncclRedOp_t, Reduction::Factor>;

// Calls `function` with a value of the C++ type that `type` names.
template <class Function>
auto with_type(ncclDataType_t type, Function function) {
  switch (type) {
    case ncclInt8:
      return function(int8_t{});
    case ncclUint8:
      return function(uint8_t{});
    case ncclInt32:
      return function(int32_t{});
    case ncclUint32:
      return function(uint32_t{});
    case ncclInt64:
      return function(int64_t{});
    case ncclUint64:
      return function(uint64_t{});
    case ncclFloat16:
      return function(c10::Half{});
    case ncclFloat32:
      return function(float{});
    case ncclFloat64:
      return function(double{});
    case ncclBfloat16:
      return function(c10::BFloat16{});
    case ncclFloat8e4m3:
      return function(c10::Float8_e4m3fn{});
    case ncclFloat8e5m2:
      return function(c10::Float8_e5m2{});
    default:
      throw std::invalid_argument("simgpu: NCCL has no data type " + std::to_string(type));
  }
}

template <class Number>
Number combine_two(ncclRedOp_t op, Number left, Number right) {
  switch (op) {
    case ncclProd:
      return left * right;
    case ncclMax:
      return left < right ? right : left;
    case ncclMin:
      return right < left ? right : left;
    default:
      return left + right;
  }
}

}  // namespace

size_t item_bytes(ncclDataType_t type) {
  return with_type(type, [](auto number) { return sizeof number; });
}

Reduction::Reduction(ncclRedOp_t op, ncclDataType_t type, int rank_count) : op(op), type(type), rank_count(rank_count) {
  if (op >= ncclNumOps) {
    std::lock_guard guard(factors_mutex);
    factor = factors.at(op);
  }
}

std::string Reduction::name() const {
  return factor ? "a pre-multiplied sum" : "operator " + std::to_string(op);
}

Span Reduction::factor_span() const {
  bool is_on_device = factor && factor->on_device;
  return is_on_device ? reads(factor->on_device, item_bytes(type)) : reads(nullptr, 0);
}

// As in NCCL, an average of floating-point numbers is scaled before the sum, and one of integers is divided after it.
std::string Reduction::contribution(const void* input, size_t count) const {
  std::string bytes(static_cast<const char*>(input), count * item_bytes(type));
  with_type(type, [&]<class Number>(Number) {
    Number scale;
    if (factor) {
      scale = *static_cast<const Number*>(factor->on_device ? factor->on_device : factor->on_host.data());
    } else if (op == ncclAvg && !std::is_integral_v<Number>) {
      scale = static_cast<Number>(1.0 / rank_count);
    } else {
      return;
    }
    for (Number& value : std::span(reinterpret_cast<Number*>(bytes.data()), count)) {
      value = value * scale;
    }
  });
  return bytes;
}

void Reduction::combine(const std::vector<std::string>& contributions, void* output) const {
  with_type(type, [&]<class Number>(Number) {
    size_t count = contributions.front().size() / sizeof(Number);
    for (size_t index = 0; index < count; index++) {
      auto value_of = [&](int rank) { return reinterpret_cast<const Number*>(contributions[rank].data())[index]; };
      Number result = value_of(0);
      for (int rank = 1; rank < rank_count; rank++) {
        result = combine_two(op, result, value_of(rank));
      }
      if (op == ncclAvg && std::is_integral_v<Number>) {
        result = result / rank_count;
      }
      static_cast<Number*>(output)[index] = result;
    }
  });
}

}  // namespace simgpu

using namespace simgpu;

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
  Reduction::Factor factor;
  if (residence == ncclScalarDevice) {
    factor.on_device = scalar;
  } else {
    factor.on_host.assign(static_cast<const char*>(scalar), item_bytes(type));
  }
  std::lock_guard guard(factors_mutex);
  *op = factors.empty() ? ncclNumOps : static_cast<ncclRedOp_t>(factors.rbegin()->first + 1);
  factors[*op] = factor;
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t) {
  std::lock_guard guard(factors_mutex);
  return factors.erase(op) ? ncclSuccess : ncclInvalidArgument;
}
