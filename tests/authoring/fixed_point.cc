// Fixed-point arithmetic: a double holds a whole number of 1024ths. It uses TensorFlow's C API,
// which compiles in a second.
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

namespace {

constexpr double kOne = 1024;

double Add(double x, double y) { return x + y; }
double Sub(double x, double y) { return x - y; }
double Mul(double x, double y) { return std::round(x * y / kOne); }
double Div(double x, double y) { return std::round(x * kOne / y); }

// The size of an axis counted from the end, which is 1 past the tensor's rank.
int64_t SizeFromEnd(TF_Tensor* x, int axis) {
  return axis < TF_NumDims(x) ? TF_Dim(x, TF_NumDims(x) - 1 - axis) : 1;
}

double Broadcast(TF_Tensor* x, TF_Tensor* out, int64_t index) {
  int64_t offset = 0, stride = 1;
  for (int axis = 0; axis < TF_NumDims(x); ++axis) {
    offset += index % SizeFromEnd(out, axis) % SizeFromEnd(x, axis) * stride;
    index /= SizeFromEnd(out, axis);
    stride *= SizeFromEnd(x, axis);
  }
  return static_cast<double*>(TF_TensorData(x))[offset];
}

template <double (*F)(double, double)>
void Compute(void*, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor *x, *y;
  TF_GetInput(context, 0, &x, status);
  TF_GetInput(context, 1, &y, status);
  std::vector<int64_t> shape;
  int64_t size = 1;
  for (int axis = std::max(TF_NumDims(x), TF_NumDims(y)) - 1; axis >= 0; --axis) {
    shape.push_back(std::max(SizeFromEnd(x, axis), SizeFromEnd(y, axis)));
    size *= shape.back();
  }
  TF_Tensor* out = TF_AllocateOutput(context, 0, TF_DOUBLE, shape.data(), shape.size(),
                                     size * sizeof(double), status);
  for (int64_t i = 0; i < size; ++i) {
    static_cast<double*>(TF_TensorData(out))[i] = F(Broadcast(x, out, i), Broadcast(y, out, i));
  }
  for (TF_Tensor* tensor : {x, y, out}) TF_DeleteTensor(tensor);
  TF_DeleteStatus(status);
}

bool Register(const char* name, void (*compute)(void*, TF_OpKernelContext*)) {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  TF_OpDefinitionBuilderAddInput(op, "x: double");
  TF_OpDefinitionBuilderAddInput(op, "y: double");
  TF_OpDefinitionBuilderAddOutput(op, "z: double");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", nullptr, compute, nullptr),
                           status);
  TF_DeleteStatus(status);
  return true;
}

const bool kRegistered = Register("FixedAdd", Compute<Add>) && Register("FixedSub", Compute<Sub>) &&
                         Register("FixedMul", Compute<Mul>) && Register("FixedDiv", Compute<Div>);

}  // namespace
