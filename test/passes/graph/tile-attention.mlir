// RUN: ktir-opt %s --split-input-file | ktir-opt --split-input-file | FileCheck %s --check-prefix=TEXT
// RUN: ktir-opt %s --split-input-file --ktir-tile-attention | FileCheck %s

// Short scores are computed whole, and the band and the padding mask them once.
// TEXT-LABEL: @whole
// TEXT: ktir.attention(%{{.+}}[i, d], %{{.+}}[j, d], %{{.+}}[j, e], %{{.+}}[j]) -> [i, e]
// TEXT: steps(tanh, keep -inf)
// TEXT: band(-inf, 0)
// CHECK-LABEL: @whole
// CHECK: call @prep
// CHECK: batchmatmul
// CHECK: tanh
// CHECK: where3
// CHECK-NOT: where3
// CHECK: batchmatmul
!x = !torch.vtensor<[128,64],f16>
module @whole attributes {ktir.stage = "graph"} {
  func.func @main(%a: !x, %b: !torch.vtensor<[128],i1>) -> !x {
    %x = ktir.upload %a : tensor<128x64xf16>
    %real = ktir.upload %b : tensor<128xf16>
    %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e], %real[j]) -> [i, e] for (i: 128, j: 128, d: 64, e: 64)
        dtype f16 scale 0.125 steps(tanh, keep -inf) band(-inf, 0) safe : tensor<128x64xf16>
    %h = ktir.download %o : !x
    return %h : !x
  }
}

// -----

// CHECK-LABEL: @in_blocks
// CHECK: ktir.time_loop {{.+}} carrying
// CHECK: batchmatmul({{.+}}t1
!x = !torch.vtensor<[16384,64],f16>
module @in_blocks attributes {ktir.stage = "graph"} {
  func.func @main(%a: !x) -> !x {
    %x = ktir.upload %a : tensor<16384x64xf16>
    %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 16384, j: 16384, d: 64, e: 64)
        dtype f16 scale 0.125 : tensor<16384x64xf16>
    %h = ktir.download %o : !x
    return %h : !x
  }
}

// -----

// The mask's offset is the same in both calls, so @main finds it once.
// CHECK-LABEL: @in_a_layer
// CHECK: func.func @main
// CHECK: ktir.compute max(
// CHECK-NOT: ktir.compute max(
// CHECK-COUNT-2: call @layer
!x = !torch.vtensor<[64,64],f16>
!t = tensor<64x64xf16>
module @in_a_layer attributes {ktir.stage = "graph"} {
  func.func @main(%a: !x, %b: !x) -> !x {
    %x = ktir.upload %a : !t
    %mask = ktir.upload %b : !t
    %y = call @layer(%x, %mask) : (!t, !t) -> !t
    %z = call @layer(%y, %mask) : (!t, !t) -> !t
    %h = ktir.download %z : !t -> !x
    return %h : !x
  }
  func.func private @layer(%x: !t, %mask: !t) -> !t attributes {ktir.kind = "layer"} {
    %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e], %mask[i, j]) -> [i, e] for (i: 64, j: 64, d: 64, e: 64)
        dtype f16 scale 0.125 steps(bias) : !t
    return %o : !t
  }
}
