// RUN: parcomp-opt %s --split-input-file --verify-diagnostics -p verify-lowered | filecheck %s

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @pending_sum_passes_a_linear_op
  func.func @pending_sum_passes_a_linear_op(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    %sum = nn.reduce_sum %x axes [0] pending [4:1] : (tensor<2x8xf32>) -> tensor<8xf32>
    %minus = nn.neg %sum : (tensor<8xf32>) -> tensor<8xf32>
    %0 = dist.all_reduce %minus over [4:1] : (tensor<8xf32>) -> tensor<8xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    %sum = nn.reduce_sum %x axes [0] pending [4:1] : (tensor<2x8xf32>) -> tensor<8xf32>
    // CHECK: error: nn.relu "act": is not linear, but takes a pending reduction; all-reduce its operand first
    %act = nn.relu %sum : (tensor<8xf32>) -> tensor<8xf32>
    func.return
  }
}
