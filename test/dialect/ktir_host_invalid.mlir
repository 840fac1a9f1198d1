// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What the copies, buffers and launches refuse.

func.func @upload_of_other_size(%host: !torch.vtensor<[4],f16>) {
  // expected-error @below {{has 4 elements on the host but 8 on the device}}
  %0 = ktir.upload %host : tensor<8xf16>
  return
}

// -----

func.func @upload_of_dynamic_shape(%host: !torch.vtensor<[?],f16>) {
  // expected-error @below {{expects a host tensor with a static shape and a known dtype}}
  %0 = ktir.upload %host : tensor<4xf16>
  return
}

// -----

func.func @upload_with_integer_fill(%host: !torch.vtensor<[4],f16>) {
  // expected-error @below {{expects fill to be of kind float}}
  %0 = ktir.upload %host {fill = 0} : tensor<4xf16>
  return
}

// -----

func.func @download_of_other_size(%x: tensor<8xf16>) {
  // expected-error @below {{has 4 elements on the host but 8 on the device}}
  %0 = ktir.download %x : !torch.vtensor<[4],f16>
  return
}

// -----

func.func @write_back_of_other_shape(%x: tensor<2x2xf16>, %host: !torch.vtensor<[4],f16>) {
  // expected-error @below {{expects the same shape on the device and on the host}}
  ktir.write_back %x to %host
  return
}

// -----

func.func @write_back_to_a_temporary(%x: tensor<4xf16>) {
  %host = ktir.download %x : !torch.vtensor<[4],f16>
  // expected-error @below {{expects to write to an argument}}
  ktir.write_back %x to %host
  return
}

// -----

func.func @write_back_along_missing_dim(%x: tensor<4xf16>, %host: !torch.vtensor<[4],f16>) {
  // expected-error @below {{expects a dim of a tensor of rank 1, but has 1}}
  ktir.write_back %x to %host dim 1 range [0, 1]
  return
}

// -----

func.func @write_back_of_float_rows(%x: tensor<4xf16>, %host: !torch.vtensor<[4],f16>, %rows: !torch.vtensor<[4],f16>) {
  // expected-error @below {{expects rows that are integers}}
  ktir.write_back %x to %host[%rows] dim 0
  return
}

// -----

func.func @write_back_without_rows(%x: tensor<4xf16>, %host: !torch.vtensor<[4],f16>) {
  // expected-error @below {{expects range to be a list of integers}}
  ktir.write_back %x to %host dim 0
  return
}

// -----

func.func @write_back_past_the_end(%x: tensor<4xf16>, %host: !torch.vtensor<[4],f16>) {
  // expected-error @below {{expects a range within 4 rows, but has [2, 5]}}
  ktir.write_back %x to %host dim 0 range [2, 5]
  return
}

// -----

func.func @buffer_in_unknown_space() {
  // expected-error @below {{has an unknown space or format in 'hbm', 'f16'}}
  %0 = ktir.buffer 128 bytes of f16 in hbm at 0
  return
}

// -----

func.func @buffer_of_no_bytes() {
  // expected-error @below {{expects an address that is not negative and a positive size}}
  %0 = ktir.buffer 0 bytes of f16 in ddr at 0
  return
}

// -----

func.func @copy_through_unknown_pointer(%p: index) {
  // expected-error @below {{expects a pointer that comes straight from a ktir.buffer}}
  %0 = ktir.copy_out %p dci([4] host [1] device [1]) : !torch.vtensor<[4],f16>
  return
}

// -----

func.func @copy_past_the_host_tensor(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{reaches element 4 of a host tensor of 4}}
  ktir.copy_in %host to %p dci([4] host [1] + 1 device [1])
  return
}

// -----

func.func @copy_with_float_limit(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{expects limit to be of kind integer}}
  ktir.copy_in %host to %p dci([4] host [1] device [1]) {limit = 2.000000e+00 : f64}
  return
}

// -----

func.func @nest_without_strides(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{expects each nest to have sizes, host_strides, device_strides, host_offset, device_offset}}
  "ktir.copy_in"(%host, %p) {dci = [{sizes = [4]}]} : (!torch.vtensor<[4],f16>, index) -> ()
  return
}

// -----

func.func @nest_with_float_size(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{expects a nest's sizes and strides to be a list of integers}}
  "ktir.copy_in"(%host, %p) {dci = [{sizes = [4.0], host_strides = [1], device_strides = [1], host_offset = 0, device_offset = 0}]} : (!torch.vtensor<[4],f16>, index) -> ()
  return
}

// -----

func.func @nest_with_float_offset(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{expects a nest's offsets to be a list of integers}}
  "ktir.copy_in"(%host, %p) {dci = [{sizes = [4], host_strides = [1], device_strides = [1], host_offset = 0.0, device_offset = 0}]} : (!torch.vtensor<[4],f16>, index) -> ()
  return
}

// -----

func.func @nest_with_negative_stride(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{expects each nest to have two strides for each size, and none negative}}
  "ktir.copy_in"(%host, %p) {dci = [{sizes = [4], host_strides = [-1], device_strides = [1], host_offset = 0, device_offset = 0}]} : (!torch.vtensor<[4],f16>, index) -> ()
  return
}

// -----

func.func @copy_back_past_the_end(%host: !torch.vtensor<[4],f16>) {
  %p = ktir.buffer 128 bytes of f16 in ddr at 0
  // expected-error @below {{expects a range within 4 rows, but has [0, 5]}}
  ktir.copy_back %p to %host dci([4] host [1] device [1]) dim 0 range [0, 5]
  return
}

// -----

func.func @launch_of_a_string(%p: index) {
  // expected-error @below {{expects callee to name a function}}
  "ktir.launch"(%p) {callee = "f", kernel = 0} : (index) -> ()
  return
}

// -----

func.func @assign_of_another_type(%count: !torch.vtensor<[2],si64>, %steps: !torch.vtensor<[1],si64>) {
  // expected-error @below {{expects two host tensors of one type}}
  ktir.assign %count to %steps
  return
}

// -----

func.func @assign_to_a_result(%x: tensor<4xf16>, %host: !torch.vtensor<[4],f16>) {
  %down = ktir.download %x : !torch.vtensor<[4],f16>
  // expected-error @below {{expects to write to an argument}}
  ktir.assign %host to %down
  return
}
