// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// Attributes that an op does not know, and regions that are not well formed.

func.func @misspelt(%x: tensor<8xf16>) {
  // expected-error @below {{has no attribute 'masc'; is it 'mask'?}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) {masc = 0.0} : tensor<8xf16>
  return
}

// -----

func.func @our_own_prefix(%x: tensor<8xf16>) {
  // expected-error @below {{has no attribute 'ktir.note'}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) {ktir.note} : tensor<8xf16>
  return
}

// -----

func.func @kernel_is_a_word(%x: tensor<8xf16>) {
  // expected-error @below {{has kernel = banana, which must number one run of adjacent ops}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) {kernel = "banana"} : tensor<8xf16>
  return
}

// -----

func.func @memory_is_a_number(%x: tensor<8xf16>) {
  // expected-error @below {{expects memory to be #ktir.lx or #ktir.ddr, not 3}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) {memory = 3} : tensor<8xf16>
  return
}

// -----

func.func @mask_is_an_integer(%x: tensor<8xf16>) {
  // expected-error @below {{expects mask to be of kind float, not 0}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) {mask = 0} : tensor<8xf16>
  return
}

// -----

func.func @counter_outside_a_loop(%x: tensor<8xf16>) {
  // expected-error @below {{but is inside 0 time loops}}
  %0 = ktir.compute abs(%x[i + t0]) -> [i] for (i: 8) : tensor<8xf16>
  return
}

// -----

func.func @trips_run_off_the_end(%x: tensor<8xf16>) {
  ktir.time_loop 2 {
    // expected-error @below {{reaches position 8 of a dim of size 8}}
    %0 = ktir.compute abs(%x[i + t0]) -> [i] for (i: 8) : tensor<8xf16>
    ktir.yield
  }
  return
}

// -----

func.func @no_trips(%x: tensor<8xf16>) {
  // expected-error @below {{trips, but has 0}}
  ktir.time_loop 0 {
    %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>
    ktir.yield
  }
  return
}

// -----

func.func @carried_is_not_yielded(%x: tensor<8xf16>) {
  // expected-error @below {{expects to yield a value of the same type for each that it carries}}
  ktir.time_loop 2 carrying(%a = %x) {
    %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>
    ktir.yield
  }
  return
}

// -----

func.func @carried_without_argument(%x: tensor<8xf16>) {
  // expected-error @below {{expects one block, with an argument for each of 1 operands}}
  %1 = "ktir.time_loop"(%x) ({
    %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>
    ktir.yield %0
  }) {trips = 2} : (tensor<8xf16>) -> tensor<8xf16>
  return
}

// -----

func.func @result_is_not_yielded(%x: tensor<8xf16>) {
  // expected-error @below {{expects to end by yielding a value of the type of each result}}
  %1 = "ktir.kernel"() ({
    %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>
    ktir.yield
  }) : () -> tensor<8xf16>
  return
}

// -----

func.func @empty_kernel(%x: tensor<8xf16>) {
  // expected-error @below {{expects to hold device ops and time loops, at least one, and nothing else}}
  ktir.kernel {
    ktir.yield
  }
  return
}

// -----

func.func @host_op_in_a_kernel(%x: tensor<8xf16>) {
  // expected-error @below {{expects to hold device ops and time loops}}
  ktir.kernel {
    %0 = ktir.empty : tensor<8xf16>
    ktir.yield
  }
  return
}

// -----

func.func @kernel_in_another_region(%x: tensor<8xf16>) {
  scf.execute_region {
    // expected-error @below {{must be directly inside a function}}
    ktir.kernel {
      %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>
      ktir.yield
    }
    scf.yield
  }
  return
}

// -----

func.func @stray_yield(%x: tensor<8xf16>) {
  scf.execute_region {
    // expected-error @below {{must end a kernel or a time loop}}
    ktir.yield
  }
  return
}
