// RUN: ktir-opt %s --split-input-file --ktir-span-reduction | FileCheck %s

!x = tensor<512x1024xf16, #ktir.sticks<16x512x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "within_the_limit"
// CHECK: j: 1024) cores() :
module attributes {ktir.case = "within_the_limit", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 512, j: 1024) : !x
    return
  }
}

// -----

!x = tensor<64x4096xf16, #ktir.sticks<64x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "smallest_split_that_fits"
// CHECK: j: 4096) cores(j / 8) :
module attributes {ktir.case = "smallest_split_that_fits", ktir.stage = "sticks", ktir.target = {cores = 32, span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : !x
    return
  }
}

// -----

!a = tensor<8192x32768xf16, #ktir.sticks<512x8192x64, [1, 0, 1]>>
!b = tensor<32768x4096xf16, #ktir.sticks<64x32768x64, [1, 0, 1]>>
!c = tensor<8192x4096xf16, #ktir.sticks<64x8192x64, [1, 0, 1]>>

// 256 MiB is 4096 bytes over the limit: that is half of the first operand, and all of the second.
// CHECK-LABEL: ktir.case = "k_forced_by_the_span"
// CHECK: reduce k: 32768) cores(j / 2, k / 4) :
module attributes {ktir.case = "k_forced_by_the_span", ktir.stage = "sticks"} {
  func.func @main() {
    %a = ktir.empty : !a
    %b = ktir.empty : !b
    %c = ktir.compute batchmatmul(%a[i, k], %b[k, j]) -> [i, j] for (i: 8192, j: 4096, reduce k: 32768) : !c
    return
  }
}
