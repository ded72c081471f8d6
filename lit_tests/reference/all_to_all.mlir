// RUN: parcomp-opt %s --auto-parallel --mode semi-auto | filecheck %s

// Pins that move the split from columns to rows need all-to-alls.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<256x128xf32> {nn.role = "batch"},
    %label: tensor<256xi32> {nn.role = "batch"},
    %w: tensor<128x256xf32> {nn.role = "parameter"}
) -> (tensor<256xf32>) {
  %matmul_0 = nn.matmul %x, %w strategy [[1, 1], [1, 8]] : (tensor<256x128xf32>, tensor<128x256xf32>) -> tensor<256x256xf32>
  %transpose_0 = nn.transpose %matmul_0 perm [1, 0] strategy [[8, 1]] : (tensor<256x256xf32>) -> tensor<256x256xf32>
  %0 = nn.constant value 1.0 : () -> tensor<f32>
  %1 = nn.constant value 0.0 : () -> tensor<f32>
  %one_hot_0 = nn.one_hot %label, %0, %1 depth 256 strategy [[8, 1], [], []] : (tensor<256xi32>, tensor<f32>, tensor<f32>) -> tensor<256x256xf32>
  %softmax_cross_entropy_0 = nn.softmax_cross_entropy %transpose_0, %one_hot_0 strategy [[8, 1], [8, 1]] : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256xf32>
  func.return %softmax_cross_entropy_0 : tensor<256xf32>
}

// CHECK: cost = "96919688"
// CHECK: dist.all_gather
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<256x128xf32>, tensor<128x32xf32>)
// CHECK: dist.all_to_all
// CHECK: %transpose_0 = nn.transpose {{.*}} : (tensor<32x256xf32>)
// CHECK: dist.all_to_all
