// RUN: ktir-opt %s --split-input-file --ktir-isolate-carried | FileCheck %s
// RUN: ktir-opt %s --split-input-file --ktir-isolate-carried --ktir-isolate-carried | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "both_ends_are_copied"
// CHECK: %[[FIRST:.+]] = ktir.compute identity(%0[i, j])
// CHECK-NEXT: %[[LAST:.+]] = ktir.time_loop 4 carrying(%arg1 = %[[FIRST]])
// CHECK-NEXT: %[[SUM:.+]] = ktir.compute add(%arg1[i, j], %0[i, j])
// CHECK-NEXT: %[[NEXT:.+]] = ktir.compute identity(%[[SUM]][i, j])
// CHECK-NEXT: ktir.yield %[[NEXT]]
// CHECK-NEXT: }
// CHECK-NEXT: %[[OUT:.+]] = ktir.compute identity(%[[LAST]][i, j])
// CHECK-NEXT: ktir.download %[[OUT]]
module attributes {ktir.case = "both_ends_are_copied", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 4 carrying(%sum = %x) {
      %next = ktir.compute add(%sum[i, j], %x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!t = tensor<64x128xf16>

// %q is read before either buffer is overwritten.
// CHECK-LABEL: ktir.case = "values_that_trade_places"
// CHECK: carrying(%arg0 = %0, %arg1 = %1)
// CHECK-NEXT: ktir.compute add
// CHECK-NEXT: %[[OLD:.+]] = ktir.compute identity(%arg1[i, j])
// CHECK-NEXT: %[[P:.+]] = ktir.compute identity(%[[OLD]][i, j])
// CHECK-NEXT: %[[Q:.+]] = ktir.compute identity(
// CHECK-NEXT: ktir.yield %[[P]], %[[Q]]
module attributes {ktir.case = "values_that_trade_places", ktir.stage = "graph"} {
  func.func @main() {
    %x = ktir.empty : !t
    %y = ktir.empty : !t
    %last:2 = ktir.time_loop 4 carrying(%p = %x, %q = %y) {
      %sum = ktir.compute add(%p[i, j], %q[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %q, %sum
    }
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// Leaves alone: a value that the loop only writes into.
// CHECK-LABEL: ktir.case = "only_written_into"
// CHECK: ktir.empty
// CHECK-NEXT: ktir.time_loop 64 carrying(%arg1 = %1)
// CHECK-NEXT: %[[NEXT:.+]] = ktir.compute identity({{.+}}) into %arg1
// CHECK-NEXT: ktir.yield %[[NEXT]]
// CHECK-NEXT: }
// CHECK-NEXT: ktir.download
module attributes {ktir.case = "only_written_into", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %rows = ktir.empty : !t
    %y = ktir.time_loop 64 carrying(%so_far = %rows) {
      %next = ktir.compute identity(%x[63 - t0, j]) into %so_far[t0, j] for (j: 128)
      ktir.yield %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}
