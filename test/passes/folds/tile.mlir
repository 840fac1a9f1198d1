// RUN: ktir-opt %s --split-input-file --verify-diagnostics --ktir-tile --mlir-print-local-scope | FileCheck %s

!x = tensor<64x4096xf16, #ktir.sticks<64x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "split_is_enough"
// CHECK: cores() :
// CHECK-NOT: ktir.time_loop
module attributes {ktir.case = "split_is_enough", ktir.stage = "sticks", ktir.target = {cores = 32, span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : !x
    return
  }
}

// -----

!x = tensor<64x4096xf16, #ktir.sticks<64x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "one_core_needs_a_loop"
// CHECK: ktir.time_loop 8 {
// CHECK-NEXT: cores() trips(j / 8) :
module attributes {ktir.case = "one_core_needs_a_loop", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : !x
    return
  }
}

// -----

!x = tensor<64x2368xf16, #ktir.sticks<37x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "prime_stick_count_is_padded"
// CHECK: cores() trips(j / 2) :
// CHECK-SAME: #ktir.sticks<38x64x64,
module attributes {ktir.case = "prime_stick_count_is_padded", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 163840}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 2368) : !x
    return
  }
}

// -----

!x = tensor<64x1024xf16, #ktir.sticks<16x64x64, [1, 0, 1]>>
!sums = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>

// CHECK-LABEL: ktir.case = "long_reduced_dim_is_peeled"
// CHECK: %[[LOW:.+]] = ktir.compute sum(%0[i, j]) -> [i] for (i: 64, reduce j: 512)
// CHECK: %[[HIGH:.+]] = ktir.compute sum(%0[i, j + 512])
// CHECK: ktir.compute add(%[[LOW]][i], %[[HIGH]][i])
module attributes {ktir.case = "long_reduced_dim_is_peeled", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 1024) : !sums
    return
  }
}

// -----

// expected-error @below {{spans 524,288 bytes of a tensor of shape [64, 4096] however it is split}}
module attributes {ktir.case = "no_fold_is_enough", ktir.stage = "sticks", ktir.target = {span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : tensor<64x4096xf16, #ktir.sticks<64x64x64, [0, 1, 1]>>
    %y = ktir.compute ReStickifyOpHBM(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : tensor<64x4096xf16, #ktir.sticks<1x4096x64, [0, 1, 0]>>
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "carried_value_is_still_wanted", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{carries a value that is still wanted; run ktir-isolate-carried}}
    %y = ktir.time_loop 2 carrying(%sum = %x) {
      %next = ktir.compute add(%sum[i, j], %x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield %next
    }
    return
  }
}
