// RUN: ktir-opt %s --split-input-file --ktir-hoist-copies | FileCheck %s

!x = tensor<64x64xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,64],f16>

// CHECK-LABEL: ktir.case = "each_call_has_its_own_buffers"
// CHECK: %[[X:.+]] = ktir.upload %arg0
// CHECK-NEXT: %[[U:.+]] = ktir.upload %arg1 resident
// CHECK-NEXT: %[[FIRST:.+]] = ktir.empty
// CHECK-NEXT: %[[H:.+]] = call @layer(%[[X]], %[[U]], %[[FIRST]])
// CHECK-NEXT: %[[V:.+]] = ktir.upload %arg2 resident
// CHECK-NEXT: %[[SECOND:.+]] = ktir.empty
// CHECK-NEXT: call @layer(%[[H]], %[[V]], %[[SECOND]])
// CHECK: func.func private @layer(
// CHECK-NOT: torch.vtensor
// CHECK: %[[Y:.+]] = ktir.compute add(%arg0[i, j], %arg1[i, j]) into %arg2[i, j]
// CHECK-NEXT: return %[[Y]]
module attributes {ktir.case = "each_call_has_its_own_buffers", ktir.stage = "spmd"} {
  func.func @main(%a: !host, %u: !host {ktir.kind = "weight", ktir.name = "u"},
                  %v: !host {ktir.kind = "weight", ktir.name = "v"}) -> !host {
    %x = ktir.upload %a : !x
    %h = call @layer(%x, %u) : (!x, !host) -> !x
    %y = call @layer(%h, %v) : (!x, !host) -> !x
    %result = ktir.download %y : !x -> !host
    return %result : !host
  }
  func.func private @layer(%x: !x, %own: !host {ktir.kind = "weight"}) -> !x
      attributes {ktir.kind = "layer"} {
    %w = ktir.upload %own resident : !x
    %y = ktir.compute add(%x[i, j], %w[i, j]) -> [i, j] for (i: 64, j: 64) cores(i / 4) : !x
    return %y : !x
  }
}

// -----

!x = tensor<64x64xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,64],f16>

// CHECK-LABEL: ktir.case = "a_shared_weight_is_uploaded_once"
// CHECK: %[[U:.+]] = ktir.upload %arg1 resident
// CHECK: call @layer(%{{.+}}, %[[U]], %
// CHECK-NOT: ktir.upload
// CHECK: call @layer(%{{.+}}, %[[U]], %
module attributes {ktir.case = "a_shared_weight_is_uploaded_once", ktir.stage = "spmd"} {
  func.func @main(%a: !host, %u: !host {ktir.kind = "weight", ktir.name = "u"},
                  %v: !host {ktir.kind = "weight", ktir.name = "v"}) -> !host {
    %x = ktir.upload %a : !x
    %h = call @layer(%x, %u) : (!x, !host) -> !x
    %y = call @layer(%h, %u) : (!x, !host) -> !x
    %result = ktir.download %y : !x -> !host
    return %result : !host
  }
  func.func private @layer(%x: !x, %own: !host {ktir.kind = "weight"}) -> !x
      attributes {ktir.kind = "layer"} {
    %w = ktir.upload %own resident : !x
    %y = ktir.compute add(%x[i, j], %w[i, j]) -> [i, j] for (i: 64, j: 64) cores(i / 4) : !x
    return %y : !x
  }
}

// -----

!x = tensor<64x64xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,64],f16>

// CHECK-LABEL: ktir.case = "state_is_written_back_after_the_last_call"
// CHECK: %[[FIRST:.+]]:2 = call @layer
// CHECK-NOT: ktir.write_back
// CHECK: %[[SECOND:.+]]:2 = call @layer
// CHECK: ktir.write_back %[[FIRST]]#1 to %arg1
// CHECK-NEXT: ktir.write_back %[[SECOND]]#1 to %arg2
// CHECK: func.func private @layer(
// CHECK: %[[Y:.+]] = ktir.compute add
// CHECK-NEXT: %[[STATE:.+]] = ktir.compute neg
// CHECK-NEXT: return %[[Y]], %[[STATE]]
module attributes {ktir.case = "state_is_written_back_after_the_last_call", ktir.stage = "spmd"} {
  func.func @main(%a: !host, %u: !host {ktir.kind = "buffer", ktir.name = "u"},
                  %v: !host {ktir.kind = "buffer", ktir.name = "v"}) -> !host {
    %x = ktir.upload %a : !x
    %h = call @layer(%x, %u) : (!x, !host) -> !x
    %y = call @layer(%h, %v) : (!x, !host) -> !x
    %result = ktir.download %y : !x -> !host
    return %result : !host
  }
  func.func private @layer(%x: !x, %own: !host {ktir.kind = "buffer"}) -> !x
      attributes {ktir.kind = "layer"} {
    %w = ktir.upload %own resident : !x
    %y = ktir.compute add(%x[i, j], %w[i, j]) -> [i, j] for (i: 64, j: 64) cores(i / 4) : !x
    %new = ktir.compute neg(%y[i, j]) -> [i, j] for (i: 64, j: 64) cores(i / 4) : !x
    ktir.write_back %new to %own : !x, !host
    return %y : !x
  }
}
