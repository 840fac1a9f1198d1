// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What the `scratchpad` stage refuses.

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "no_memory", ktir.stage = "scratchpad"} {
  func.func @main() {
    // expected-error @below {{expects memory}}
    %x = ktir.empty : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "no_kernel", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    // expected-error @below {{needs a kernel at stage scratchpad}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in ddr<32768> : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "off_a_stick", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      // expected-error @below {{takes lx bytes [64, 8256), which are not whole sticks within 1625344 bytes}}
      %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<64> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "over_capacity", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      // expected-error @below {{takes lx bytes [1617280, 1625472), which are not whole sticks within 1625344 bytes}}
      %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<1617280> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "lpddr5_overlap", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      // expected-error @below {{takes ddr bytes [16384, 49152), which overlap a live buffer's [0, 32768)}}
      %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in ddr<16384> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "lx_overlap", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      %a = ktir.compute abs(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<0> : !x
      // expected-error @below {{takes lx bytes [128, 8320), which overlap a live buffer's [0, 8192)}}
      %y = ktir.compute neg(%a[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<128> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "lx_across_kernels", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    %a = ktir.kernel {
      %a = ktir.compute abs(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<0> : !x
      ktir.yield %a
    }
    ktir.kernel {
      // expected-error @below {{reads LX [0, 8192) that another kernel or time loop has written}}
      %y = ktir.compute neg(%a[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in ddr<32768> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "lx_of_other_cores", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      %a = ktir.compute abs(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<0> : !x
      // expected-error @below {{reads a slice of LX [0, 8192) that its core does not own}}
      %y = ktir.compute neg(%a[i, j]) -> [i, j] for (i: 64, j: 256) cores(j / 4) in ddr<32768> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>

module attributes {ktir.case = "split_sum_in_lx", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      // expected-error @below {{cannot keep a split sum, or part of a tensor, in LX}}
      %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 256) cores(j / 4) in lx<0> : !y
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "destination_elsewhere", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    %w = ktir.empty in ddr<32768> : !x
    ktir.kernel {
      // expected-error @below {{must have its destination's memory, which must be in LPDDR5}}
      %y = ktir.compute identity(%w[i, j]) into %x[i, j] for (i: 64, j: 256) cores(i / 4) in ddr<65536> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "download_from_lx", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    %a = ktir.kernel {
      %a = ktir.compute abs(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<0> : !x
      ktir.yield %a
    }
    // expected-error @below {{cannot copy between the host and LX}}
    %result = ktir.download %a : !torch.vtensor<[64,256],f16>
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "empty_in_lx", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in lx<0> : !x
    ktir.kernel {
      // expected-error @below {{cannot make a tensor in LX}}
      %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in ddr<0> : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "carried_value_moves", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      // expected-error @below {{must yield each carried value in the memory that it came in}}
      %y = ktir.time_loop 2 carrying(%old = %x) {
        %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) cores() in ddr<16384> : !x
        ktir.yield %next
      }
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "carried_value_changes_cores", ktir.stage = "scratchpad"} {
  func.func @main() {
    %x = ktir.empty in ddr<0> : !x
    ktir.kernel {
      %first = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 2) in lx<0> : !x
      %y = ktir.time_loop 2 carrying(%old = %first) {
        // expected-error @below {{gives the cores other slices than the value that it replaces has}}
        %next = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) cores(j / 2) in lx<0> : !x
        ktir.yield %next
      }
      ktir.yield
    }
    return
  }
}
