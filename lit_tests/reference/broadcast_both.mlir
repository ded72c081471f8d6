// RUN: parcomp-opt %s --auto-parallel | filecheck %s
// RUN: parcomp-opt %s --auto-parallel | filecheck %s --check-prefix=SILENT

// A dim of size 1 that broadcasts is never split.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<64x32xf32>,
    %y: tensor<32x1xf32>,
    %b: tensor<1x64xf32>
) -> (tensor<64x64xf32>) {
  %matmul_0 = nn.matmul %x, %y : (tensor<64x32xf32>, tensor<32x1xf32>) -> tensor<64x1xf32>
  %floor_div_0 = nn.floor_div %matmul_0, %b : (tensor<64x1xf32>, tensor<1x64xf32>) -> tensor<64x64xf32>
  func.return %floor_div_0 : tensor<64x64xf32>
}

// CHECK: cost = "1440"
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<8x32xf32>, tensor<32x1xf32>)
// CHECK: %floor_div_0 = nn.floor_div {{.*}} : (tensor<8x1xf32>, tensor<1x64xf32>)

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
