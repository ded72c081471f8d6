// RUN: parcomp-opt %s -p apply-pins --pin arg0=2,2 --pin 'fc=[[1,1],[1,8]]' | filecheck %s
// RUN: parcomp-opt %s -p apply-pins --mode data-parallel | filecheck %s --check-prefix DROPPED
// RUN: not parcomp-opt %s -p apply-pins --pin 'fcc=[[1,1],[1,8]]' 2>&1 | filecheck %s --check-prefix UNKNOWN
// RUN: not parcomp-opt %s -p apply-pins --pin x=4,4 2>&1 | filecheck %s --check-prefix MANY

// CHECK{LITERAL}: %x: tensor<8x16xf32> {dist.pin = #dist.layout<[[2:2], [2:1]]>}
func.func @main(%x: tensor<8x16xf32>, %w: tensor<16x32xf32>) -> tensor<8x32xf32> {
  // CHECK{LITERAL}: nn.matmul %x, %w strategy [[1, 1], [1, 8]]
  %fc = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  // CHECK{LITERAL}: nn.relu %fc strategy [[8, 1]]
  // DROPPED: nn.relu %fc :
  %act = nn.relu %fc strategy [[8, 1]] : (tensor<8x32xf32>) -> tensor<8x32xf32>
  func.return %act : tensor<8x32xf32>
}
// UNKNOWN: error: no argument or op to pin is named 'fcc'; did you mean 'fc'?
// MANY: error: argument "x": the pin makes 16 pieces, and there are 8 devices
