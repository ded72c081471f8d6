// RUN: parcomp-opt %s --split-input-file --verify-diagnostics -p search-strategies | filecheck %s

func.func @main(%x: tensor<6x6xf32>) -> tensor<6x6xf32> {
  // CHECK: errors.mlir:5:3: error: nn.relu "act": the pin makes 3 pieces, and there are 8 devices; make its counts multiply to one of 1, 2, 4, 8
  %act = nn.relu %x strategy [[3, 1]] : (tensor<6x6xf32>) -> tensor<6x6xf32>
  func.return %act : tensor<6x6xf32>
}

// -----

func.func @main(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  // CHECK: error: nn.matmul "fc": dim 1 of operand 0 and dim 0 of operand 1 must be split alike; give them the same count
  %fc = nn.matmul %x, %x strategy [[1, 2], [4, 1]] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  func.return %fc : tensor<8x8xf32>
}

// -----

func.func @main(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  // CHECK{LITERAL}: error: nn.relu "act": a strategy has a count for each dim of each operand; write it as [[1, 1]]
  %act = nn.relu %x strategy [[8]] : (tensor<8x8xf32>) -> tensor<8x8xf32>
  func.return %act : tensor<8x8xf32>
}

// -----

builtin.module attributes {parcomp.options = {device_memory_capacity = "1KiB"}} {
  // CHECK: error: no plan fits in 1 KiB a device: any plan needs at least 4 KiB
  func.func @main(%w: tensor<64x64xf32> {nn.role = "parameter"}) -> tensor<64x64xf32> {
    %act = nn.relu %w : (tensor<64x64xf32>) -> tensor<64x64xf32>
    func.return %act : tensor<64x64xf32>
  }
}
