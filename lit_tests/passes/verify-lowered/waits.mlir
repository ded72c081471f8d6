// RUN: parcomp-opt %s --split-input-file --verify-diagnostics -p verify-lowered | filecheck %s

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK: error: dist.permute: is async and is awaited 0 times
    %0 = dist.permute %x over [4:1] to [4:1] shift 1 async true : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK: error: dist.permute: is async and is awaited 2 times
    %0 = dist.permute %x over [4:1] to [4:1] shift 1 async true : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %1 = dist.wait %0 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %2 = dist.wait %0 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK: error: dist.permute: is read before it has arrived
    %0 = dist.permute %x over [4:1] to [4:1] shift 1 async true : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %1 = nn.neg %0 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %2 = dist.wait %0 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK: error: dist.wait: its operand is not the result of an async collective
    %0 = dist.wait %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK: only a collective can be async
    %0 = nn.neg %x async true : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %1 = dist.wait %0 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %0 = nn.matmul %x, %x pending [4:1] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %1, %2 = dist.optimization_barrier %x, %0 : (tensor<8x8xf32>, tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>)
    %fine = nn.relu %1 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: error: nn.relu "act": is not linear
    %act = nn.relu %2 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}
