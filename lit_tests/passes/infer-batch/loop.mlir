// RUN: parcomp-opt %s -p infer-batch | filecheck %s

// A loop that stays rolled scans the 300 time steps, so the batch is dim 1, and dim 0 of the carry.
// CHECK: %w: tensor<16x16xf32>,
// CHECK: %h0: tensor<8x16xf32> {nn.batch_dim = 0}
// CHECK: %xs: tensor<300x8x16xf32> {nn.batch_dim = 1}
func.func @main(%w: tensor<16x16xf32>, %h0: tensor<8x16xf32>, %xs: tensor<300x8x16xf32>) -> tensor<8x16xf32> {
  %last = control.scan %h0, %xs, %w trips 300 carries 1 slices 1
      : (tensor<8x16xf32>, tensor<300x8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32> {
  ^body(%h: tensor<8x16xf32>, %x: tensor<8x16xf32>, %weight: tensor<16x16xf32>):
    %mixed = nn.matmul %h, %weight : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
    %next = nn.add %mixed, %x : (tensor<8x16xf32>, tensor<8x16xf32>) -> tensor<8x16xf32>
    control.yield %next : tensor<8x16xf32>
  }
  func.return %last : tensor<8x16xf32>
}
