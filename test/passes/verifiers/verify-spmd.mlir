// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What the `spmd` stage refuses.

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "no_fold", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{needs a fold at stage spmd}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "too_many_cores", ktir.stage = "spmd", ktir.target = {cores = 2}} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{uses 4 cores, but the target has 2}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>

module attributes {ktir.case = "tiled_reduction", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{may split one reduced loop, over cores only, and not a window}}
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 256) cores() trips(j / 2) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>

module attributes {ktir.case = "scattered_partial_sums", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{must give adjacent cores to the slices of a reduced loop}}
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 256) cores(j / 2, i / 2) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<6x64x64, [1, 0, 1]>>
!y = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>

module attributes {ktir.case = "uneven_reduction", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{cannot cut the 4 steps of loop 1 into 3 equal slices}}
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 256) cores(j / 3) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "span", ktir.stage = "spmd", ktir.target = {span_bytes = 16384}} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{spans 32768 bytes of a tensor on one core, over the limit of 16384}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "trips_without_loop", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{has 2 trips, but its loop has 1}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "reads_another_trip", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    ktir.time_loop 2 {
      %a = ktir.compute abs(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
      // expected-error @below {{reads, in a time loop, what another trip of that loop writes}}
      %y = ktir.compute neg(%a[i, j]) -> [i, j] for (i: 64, j: 256) cores() trips(j / 2) : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "overwrites_its_input", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{reads the tensor that it overwrites}}
    %y = ktir.compute identity(%x[i, j]) into %x[i, j] for (i: 64, j: 256) cores() : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "reads_overwritten", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    %w = ktir.empty : !x
    %y = ktir.compute identity(%w[i, j]) into %x[i, j] for (i: 64, j: 256) cores() : !x
    // expected-error @below {{reads a tensor that an earlier op has overwritten in place}}
    %z = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores() : !x
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "overwrites_on_every_trip", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    %w = ktir.empty : !x
    ktir.time_loop 2 {
      // expected-error @below {{overwrites a tensor that the next trip of its loop needs}}
      %y = ktir.compute identity(%w[i, j]) into %x[i, j] for (i: 64, j: 128) cores()
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "tiles_and_carries", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{cannot both tile its ops and carry values or hold another loop}}
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) cores() trips(i / 2) : !x
      ktir.yield %next
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "carries_a_value_from_outside", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    %w = ktir.empty : !x
    // expected-error @below {{must carry values that its own ops make, each in a buffer of its own}}
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %n = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) cores() : !x
      ktir.yield %w
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

module attributes {ktir.case = "carried_is_read_out_of_place", ktir.stage = "spmd"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.time_loop 2 carrying(%old = %x) {
      // expected-error @below {{reads the carried tensor that it overwrites, other than in place}}
      %next = ktir.compute sub(%old[i, j], %old[0, j]) -> [i, j] for (i: 64, j: 128) cores() : !x
      ktir.yield %next
    }
    return
  }
}
