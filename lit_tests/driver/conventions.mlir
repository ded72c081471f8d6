// RUN: parcomp-opt --auto-parallel < %s | parcomp-opt -p verify-lowered | filecheck %s
// RUN: parcomp-opt --auto-parallel %s --devices 2 -o %t && filecheck %s --check-prefix FLAG < %t
// RUN: parcomp-opt %s -p default-strategies,shard,insert-collectives --print-between-passes | filecheck %s --check-prefix BETWEEN

// The device count comes from the flag, or else from the module.
// CHECK: nn.relu %x : (tensor<3x4xf32>)
// FLAG: nn.relu %x : (tensor<6x4xf32>)
builtin.module attributes {dist.devices = 4} {
  func.func @main(%x: tensor<12x4xf32> {nn.role = "batch"}) -> tensor<12x4xf32> {
    %act = nn.relu %x : (tensor<12x4xf32>) -> tensor<12x4xf32>
    func.return %act : tensor<12x4xf32>
  }
}
// BETWEEN: IR after default-strategies:
// BETWEEN{LITERAL}: placement [[4:1], []]
// BETWEEN: IR after shard:
// BETWEEN: dist.local = true
// BETWEEN: builtin.module
