// RUN: parcomp-opt %s --auto-parallel --mode semi-auto | filecheck %s

// A split contraction is summed within pairs of devices, each of which keeps its half.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<64x32xf32>,
    %y: tensor<32x64xf32>,
    %b: tensor<64x64xf32>
) -> (tensor<64x64xf32>) {
  %matmul_0 = nn.matmul %x, %y strategy [[2, 2], [2, 2]] : (tensor<64x32xf32>, tensor<32x64xf32>) -> tensor<64x64xf32>
  %sub_0 = nn.sub %matmul_0, %b strategy [[4, 2], [4, 2]] : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  func.return %sub_0 : tensor<64x64xf32>
}

// CHECK: cost = "1347584"
// CHECK: %matmul_0 = nn.matmul {{.*}} : (tensor<32x16xf32>, tensor<16x32xf32>)
// CHECK: dist.reduce_scatter {{.*}} over [2:2]
// CHECK: %sub_0 = nn.sub {{.*}} : (tensor<16x32xf32>, tensor<16x32xf32>)
