// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What the `scratchpad` stage refuses.

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>

module attributes {ktir.case = "no_memory", ktir.stage = "scratchpad"} {
  func.func @main() {
    // expected-error @below {{expects memory}}
    %x = "ktir.empty"() : () -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "no_kernel", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    // expected-error @below {{needs a kernel at stage scratchpad}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, memory = {space = "ddr", address = 32768}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#tiled = #ktir.fold<[4, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 4, 0)>>

module attributes {ktir.case = "kernel_inside_loop", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0, kernel = 0, memory = {space = "ddr", address = 32768}
    } : (!x) -> !x
    // expected-error @below {{starts a kernel inside loop 0}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0, kernel = 1, memory = {space = "ddr", address = 65536}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "off_a_stick", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    // expected-error @below {{takes lx bytes [64, 8256), which are not whole sticks within 1625344 bytes}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 64}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "over_capacity", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    // expected-error @below {{takes lx bytes [1617280, 1625472), which are not whole sticks within 1625344 bytes}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 1617280}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "lpddr5_overlap", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    // expected-error @below {{takes ddr bytes [16384, 49152), which overlap a live buffer's [0, 32768)}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "ddr", address = 16384}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "lx_overlap", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 0}
    } : (!x) -> !x
    // expected-error @below {{takes lx bytes [128, 8320), which overlap a live buffer's [0, 8192)}}
    %y = "ktir.compute"(%a) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 128}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "lx_across_kernels", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 0}
    } : (!x) -> !x
    // expected-error @below {{reads LX [0, 8192) that another kernel or time loop has written}}
    %y = "ktir.compute"(%a) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 1, memory = {space = "ddr", address = 32768}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "lx_of_other_cores", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 0}
    } : (!x) -> !x
    // expected-error @below {{reads a slice of LX [0, 8192) that its core does not own}}
    %y = "ktir.compute"(%a) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>, kernel = 0, memory = {space = "ddr", address = 32768}
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [-1, 0, -1]}>>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "split_sum_in_lx", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    // expected-error @below {{cannot keep a split sum, or part of a tensor, in LX}}
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [64, 256], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1], fold = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>, kernel = 0, memory = {space = "lx", address = 0}
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "destination_elsewhere", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    %w = "ktir.empty"() {memory = {space = "ddr", address = 32768}} : () -> !x
    // expected-error @below {{must have its destination's memory, which must be in LPDDR5}}
    %y = "ktir.compute"(%w, %x) {
      opfunc = "identity", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 1>,
      fold = #rows, kernel = 0, memory = {space = "ddr", address = 65536}
    } : (!x, !x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "download_from_lx", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
    %a = "ktir.compute"(%x) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 0}
    } : (!x) -> !x
    // expected-error @below {{cannot copy between the host and LX}}
    %result = "ktir.download"(%a) : (!x) -> !torch.vtensor<[64,256],f16>
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

module attributes {ktir.case = "empty_in_lx", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = "ktir.empty"() {memory = {space = "lx", address = 0}} : () -> !x
    // expected-error @below {{cannot make a tensor in LX}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "ddr", address = 0}
    } : (!x) -> !x
    return
  }
}
