// RUN: ktir-opt %s --split-input-file --ktir-span-reduction --mlir-print-local-scope | FileCheck %s

!x = tensor<512x1024xf16, #ktir.layout<{device_size = [16, 512, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "within_the_limit"
// CHECK: fold = #ktir.fold<[1, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (0, 0)>>
module attributes {ktir.case = "within_the_limit", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [512, 1024], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x4096xf16, #ktir.layout<{device_size = [64, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "smallest_split_that_fits"
// CHECK: fold = #ktir.fold<[8, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (0, d0)>>
module attributes {ktir.case = "smallest_split_that_fits", ktir.stage = "sticks", ktir.target = {cores = 32, span_bytes = 65536}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!a = tensor<8192x32768xf16, #ktir.layout<{device_size = [512, 8192, 64], dims = [1, 0, 1]}>>
!b = tensor<32768x4096xf16, #ktir.layout<{device_size = [64, 32768, 64], dims = [1, 0, 1]}>>
!c = tensor<8192x4096xf16, #ktir.layout<{device_size = [64, 8192, 64], dims = [1, 0, 1]}>>
#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>

// 256 MiB is 4096 bytes over the limit: that is half of the first operand, and all of the second.
// CHECK-LABEL: ktir.case = "k_forced_by_the_span"
// CHECK: fold = #ktir.fold<[8, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (0, d0 floordiv 4, d0 mod 4)>>
module attributes {ktir.case = "k_forced_by_the_span", ktir.stage = "sticks"} {
  func.func @main() {
    %a = "ktir.empty"() : () -> !a
    %b = "ktir.empty"() : () -> !b
    %c = "ktir.compute"(%a, %b) {
      opfunc = "batchmatmul", sizes = [8192, 4096, 32768], maps = [#a, #b, #c], operandSegmentSizes = array<i32: 2, 0, 0>,
      reduced = [2]
    } : (!a, !b) -> !c
    return
  }
}
