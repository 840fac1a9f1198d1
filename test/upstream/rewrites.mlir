// RUN: rm -rf %t && ktir-translate --to-upstream %s -o %t
// RUN: cat %t/*.mlir > %t.all
// RUN: FileCheck %s --check-prefix=NARROW < %t.all
// RUN: FileCheck %s --check-prefix=CONSTANT < %t.all
// RUN: FileCheck %s --check-prefix=MATMUL < %t.all

// A lone sum stays in float16.
// NARROW: arith.addf %in, %in_{{[0-9]+}} : f16

// The 1 of 1 / x arrives as a tensor.
// CONSTANT: arith.constant dense<1.000000e+00> : tensor<f32>
// CONSTANT: arith.divf %in_{{[0-9]+}}, %in : f32

// MATMUL: linalg.matmul ins({{.*}}xf32>) outs(

!t = !torch.vtensor<[64,64],f16>
module attributes {ktir.stage = "torch"} {
  func.func @main(%a: !t, %b: !t) -> (!t, !t, !t) {
    %one = torch.constant.int 1
    %sum = torch.aten.add.Tensor %a, %b, %one : !t, !t, !torch.int -> !t
    %inverse = torch.aten.reciprocal %a : !t -> !t
    %product = torch.aten.mm %a, %b : !t, !t -> !t
    return %sum, %inverse, %product : !t, !t, !t
  }
}
