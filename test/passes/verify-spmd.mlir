// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What the `spmd` stage refuses.

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "no_fold", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{needs a fold at stage spmd}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "too_many_cores", ktir.stage = "spmd", ktir.target = {cores = 2}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{uses 4 cores, but the target has 2}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [-1, 0, -1]}>>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "tiled_reduction", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{may split one reduced loop, over cores only, and not a window}}
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [64, 256], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1], fold = #ktir.fold<[1, 1, 1, 2], affine_map<(core, corelet, row, time) -> (0, time)>>
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [-1, 0, -1]}>>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "scattered_partial_sums", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{must give adjacent cores to the slices of a reduced loop}}
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [64, 256], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1], fold = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core mod 2, core floordiv 2)>>
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [6, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [-1, 0, -1]}>>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "uneven_reduction", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{cannot cut the 4 steps of loop 1 into 3 equal slices}}
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [64, 256], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1], fold = #ktir.fold<[3, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "span", ktir.stage = "spmd", ktir.target = {span_bytes = 16384}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{spans 32768 bytes of a tensor on one core, over the limit of 16384}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#tiled = #ktir.fold<[4, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 4, 0)>>

module attributes {ktir.case = "trips_without_loop", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{has 2 trips, but its loop has 1}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#tiled = #ktir.fold<[4, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 4, 0)>>

module attributes {ktir.case = "broken_loop", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0
    } : (!x) -> !x
    %b = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    // expected-error @below {{has loop = 0, which must number one run of adjacent ops}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#tiled = #ktir.fold<[4, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 4, 0)>>

module attributes {ktir.case = "reads_another_trip", ktir.stage = "spmd"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0
    } : (!x) -> !x
    // expected-error @below {{reads, in a time loop, what another trip of that loop writes}}
    %y = "ktir.compute"(%a) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #ktir.fold<[1, 1, 1, 2], affine_map<(core, corelet, row, time) -> (0, time)>>, loop = 0
    } : (!x) -> !x
    return
  }
}
