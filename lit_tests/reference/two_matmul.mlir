// RUN: parcomp-opt %s --auto-parallel --devices 16 | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --devices 16 | filecheck %s --check-prefix=SILENT

// A chain of products splits its rows.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<128x32xf32>,
    %y: tensor<32x64xf32>,
    %b: tensor<64x64xf32>
) -> (tensor<128x64xf32>) {
  %matmul_0 = nn.matmul %x, %y : (tensor<128x32xf32>, tensor<32x64xf32>) -> tensor<128x64xf32>
  %matmul_1 = nn.matmul %matmul_0, %b : (tensor<128x64xf32>, tensor<64x64xf32>) -> tensor<128x64xf32>
  func.return %matmul_1 : tensor<128x64xf32>
}

// CHECK: cost = "27648"
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<8x32xf32>, tensor<32x64xf32>)
// CHECK: %matmul_1 = nn.matmul {{.*}} : (tensor<8x64xf32>, tensor<64x64xf32>)

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
