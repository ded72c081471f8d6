// RUN: parcomp-opt %s --auto-parallel --devices 16 | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --devices 16 | filecheck %s --check-prefix=SILENT

// The batch split wins the tie, and the slopes stay whole.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<16x3x128x32xf32>,
    %y: tensor<16x3x128x32xf32>,
    %b: tensor<3xf32>
) -> (tensor<16x3x128x32xf32>) {
  %mul_0 = nn.mul %x, %y : (tensor<16x3x128x32xf32>, tensor<16x3x128x32xf32>) -> tensor<16x3x128x32xf32>
  %prelu_0 = nn.prelu %mul_0, %b : (tensor<16x3x128x32xf32>, tensor<3xf32>) -> tensor<16x3x128x32xf32>
  func.return %prelu_0 : tensor<16x3x128x32xf32>
}

// CHECK: cost = "147468"
// CHECK: %mul_0 = nn.mul {{.*}} : (tensor<1x3x128x32xf32>, tensor<1x3x128x32xf32>)
// CHECK: nn.select {{.*}} -> tensor<1x3x128x32xf32>

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
