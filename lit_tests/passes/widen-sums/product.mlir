// RUN: parcomp-opt %s -p widen-sums | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x2 --f32-sums --pin 'fc=[[1,2],[2,1]]' | filecheck %s --check-prefix=SPLIT

func.func @main(%x: tensor<8x16xbf16>, %w: tensor<16x4xbf16>) -> tensor<8x4xbf16> {
  // CHECK: (tensor<8x16xbf16>, tensor<16x4xbf16>) -> tensor<8x4xf32>
  // CHECK: nn.cast {{.*}} : (tensor<8x4xf32>) -> tensor<8x4xbf16>
  %fc = nn.matmul %x, %w : (tensor<8x16xbf16>, tensor<16x4xbf16>) -> tensor<8x4xbf16>
  func.return %fc : tensor<8x4xbf16>
}

// The parts meet in f32, and only their sum is rounded.
// SPLIT: dist.{{all_reduce|reduce_scatter}} {{.*}} : (tensor<8x4xf32>)
// SPLIT: nn.cast
