// RUN: parcomp-opt %s --auto-parallel --devices 16 | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --devices 16 | filecheck %s --check-prefix=SILENT

// The split follows the rows through two transposes.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<128x32xf32>,
    %y: tensor<32x64xf32>,
    %b: tensor<64x64xf32>
) -> (tensor<128x64xf32>) {
  %matmul_0 = nn.matmul %x, %y : (tensor<128x32xf32>, tensor<32x64xf32>) -> tensor<128x64xf32>
  %matmul_1 = nn.matmul %matmul_0, %b : (tensor<128x64xf32>, tensor<64x64xf32>) -> tensor<128x64xf32>
  %transpose_0 = nn.transpose %matmul_1 perm [1, 0] : (tensor<128x64xf32>) -> tensor<64x128xf32>
  %transpose_1 = nn.transpose %transpose_0 perm [1, 0] : (tensor<64x128xf32>) -> tensor<128x64xf32>
  func.return %transpose_1 : tensor<128x64xf32>
}

// CHECK: cost = "31744"
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<8x32xf32>, tensor<32x64xf32>)
// CHECK: %matmul_1 = nn.matmul {{.*}} : (tensor<8x64xf32>, tensor<64x64xf32>)
// CHECK: %transpose_0 = nn.transpose {{.*}} : (tensor<8x64xf32>)
// CHECK: %transpose_1 = nn.transpose {{.*}} : (tensor<64x8xf32>)

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
