// RUN: parcomp-opt %s --auto-parallel --elementwise-follow | filecheck %s

// A weight with two uses is held in one layout, and its casts follow the products.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %xs0: tensor<64x64xf32>,
    %xs1: tensor<64x64xf32>,
    %w: tensor<64x64xf16> {nn.role = "parameter"}
) -> (tensor<64x64xf32>) {
  %cast_0 = nn.cast %w : (tensor<64x64xf16>) -> tensor<64x64xf32>
  %matmul_0 = nn.matmul %xs0, %cast_0 : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %cast_1 = nn.cast %w : (tensor<64x64xf16>) -> tensor<64x64xf32>
  %matmul_1 = nn.matmul %xs1, %cast_1 : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %matmul_2 = nn.matmul %matmul_1, %matmul_0 : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  func.return %matmul_2 : tensor<64x64xf32>
}

// CHECK: cost = "4124835.84"
// CHECK: %cast_0 = nn.cast {{.*}} : (tensor<64x64xf16>)
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<8x64xf32>, tensor<64x64xf32>)
// CHECK: %cast_1 = nn.cast {{.*}} : (tensor<64x64xf16>)
// CHECK: %matmul_1 = nn.matmul {{.*}} : (tensor<8x64xf32>, tensor<64x64xf32>)
// CHECK: dist.all_gather
// CHECK: %matmul_2 = nn.matmul {{.*}} : (tensor<8x64xf32>, tensor<64x64xf32>)
