// RUN: parcomp plan %s --devices 4 --pin 'fc=[[1,2],[2,2]]' -o %t.json
// RUN: parcomp-opt %s -p load-plan --plan %t.json | filecheck %s
// RUN: not parcomp-opt %s -p load-plan 2>&1 | filecheck %s --check-prefix MISSING

// CHECK: dist.devices = 4
func.func @main(%x: tensor<8x16xf32>, %w: tensor<16x32xf32>) -> tensor<8x32xf32> {
  // CHECK{LITERAL}: nn.matmul %x, %w placement [[], [2:2], [2:1]]
  %fc = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  func.return %fc : tensor<8x32xf32>
}
// MISSING: error: load-plan needs a file
