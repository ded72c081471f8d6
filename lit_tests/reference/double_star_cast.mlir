// RUN: parcomp-opt %s --auto-parallel | filecheck %s

// Two products meet in a third, which splits the dim that it contracts.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<32x8xf32>,
    %y: tensor<8x16xf32>,
    %z: tensor<8x16xf32>,
    %w: tensor<16x32xf32>
) -> (tensor<8x16xf16>) {
  %matmul_0 = nn.matmul %x, %y : (tensor<32x8xf32>, tensor<8x16xf32>) -> tensor<32x16xf32>
  %matmul_1 = nn.matmul %z, %w : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  %cast_0 = nn.cast %matmul_1 : (tensor<8x32xf32>) -> tensor<8x32xf16>
  %cast_1 = nn.cast %matmul_0 : (tensor<32x16xf32>) -> tensor<32x16xf16>
  %matmul_2 = nn.matmul %cast_0, %cast_1 : (tensor<8x32xf16>, tensor<32x16xf16>) -> tensor<8x16xf16>
  func.return %matmul_2 : tensor<8x16xf16>
}

// CHECK: cost = "800960"
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<4x8xf32>, tensor<8x16xf32>)
// CHECK: %matmul_1 = nn.matmul {{.*}} : (tensor<8x16xf32>, tensor<16x4xf32>)
// CHECK: %cast_0 = nn.cast {{.*}} : (tensor<8x4xf32>)
// CHECK: %cast_1 = nn.cast {{.*}} : (tensor<4x16xf32>)
// CHECK: %matmul_2 = nn.dot {{.*}} : (tensor<8x4xf16>, tensor<4x16xf16>) -> tensor<8x16xf32>
// CHECK: dist.all_reduce {{.*}} over [8:1]
