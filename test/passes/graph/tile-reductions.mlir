// RUN: ktir-opt %s --split-input-file --ktir-tile-reductions | FileCheck %s

// The differences are eight times as large as their operands, so each block of them is made afresh.
// CHECK-LABEL: @made_afresh
// CHECK-NOT: tensor<8x8x4194304xf16>
// CHECK: ktir.time_loop {{.+}} carrying
// CHECK: sub({{.+}}t0
// CHECK: ktir.compute max(
// CHECK: ktir.compute maximum(
!rows = !torch.vtensor<[8,4194304],f16>
!peaks = !torch.vtensor<[8,8],f16>
module @made_afresh attributes {ktir.stage = "graph"} {
  func.func @main(%a: !rows) -> !peaks {
    %x = ktir.upload %a : tensor<8x4194304xf16>
    %d = ktir.compute sub(%x[i, k], %x[j, k]) -> [i, j, k] for (i: 8, j: 8, k: 4194304) : tensor<8x8x4194304xf16>
    %m = ktir.compute max(%d[i, j, k]) -> [i, j] for (i: 8, j: 8, reduce k: 4194304) : tensor<8x8xf16>
    %h = ktir.download %m : !peaks
    return %h : !peaks
  }
}

// -----

// CHECK-LABEL: @negative_stored_anyway
// CHECK-NOT: ktir.time_loop
// CHECK: reduce j: 4194304
module @negative_stored_anyway attributes {ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[8,4194304],f16>) -> !torch.vtensor<[8],f16> {
    %x = ktir.upload %a : tensor<8x4194304xf16>
    %m = ktir.compute max(%x[i, j]) -> [i] for (i: 8, reduce j: 4194304) : tensor<8xf16>
    %h = ktir.download %m : !torch.vtensor<[8],f16>
    return %h : !torch.vtensor<[8],f16>
  }
}
