// RUN: parcomp-opt %s --auto-parallel --devices 1 | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --devices 1 | filecheck %s --check-prefix=SILENT

// One device needs no collective.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<32x128xf32> {nn.role = "batch"},
    %label: tensor<32xi32> {nn.role = "batch"},
    %w: tensor<128x32xf32> {nn.role = "parameter"}
) -> (tensor<32xf32>) {
  %matmul_0 = nn.matmul %x, %w : (tensor<32x128xf32>, tensor<128x32xf32>) -> tensor<32x32xf32>
  %transpose_0 = nn.transpose %matmul_0 perm [1, 0] : (tensor<32x32xf32>) -> tensor<32x32xf32>
  %0 = nn.constant value 1.0 : () -> tensor<f32>
  %1 = nn.constant value 0.0 : () -> tensor<f32>
  %one_hot_0 = nn.one_hot %label, %0, %1 depth 32 : (tensor<32xi32>, tensor<f32>, tensor<f32>) -> tensor<32x32xf32>
  %softmax_cross_entropy_0 = nn.softmax_cross_entropy %transpose_0, %one_hot_0 : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32xf32>
  func.return %softmax_cross_entropy_0 : tensor<32xf32>
}

// CHECK: cost = "45192"
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<32x128xf32>, tensor<128x32xf32>)
// CHECK: %transpose_0 = nn.transpose {{.*}} : (tensor<32x32xf32>)

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
