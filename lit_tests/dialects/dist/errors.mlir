// RUN: parcomp-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @main(%x: tensor<2x6xf32>) {
  // CHECK: error: dist.reduce_scatter: dim 1 of tensor<2x6xf32> does not divide by 4; pad it first
  %0 = dist.reduce_scatter %x over [4:1] dim 1 : (tensor<2x6xf32>) -> tensor<2x2xf32>
  func.return
}

// -----

func.func @main(%x: tensor<2x6xf32>) {
  // CHECK: error: dist.all_gather: gives tensor<8x6xf32>, not tensor<4x6xf32>; fix the type
  %0 = dist.all_gather %x over [4:1] dim 0 : (tensor<2x6xf32>) -> tensor<4x6xf32>
  func.return
}

// -----

func.func @main(%x: tensor<4x4xf32>) {
  // CHECK: error: dist.all_to_all: gather and split must be different dims
  %0 = dist.all_to_all %x over [4:1] gather 0 split 0 : (tensor<4x4xf32>) -> tensor<4x4xf32>
  func.return
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK: error: argument 'x': its dist.layout and dist.whole do not give tensor<4x8xf32>
  func.func @main(%x: tensor<4x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    func.return
  }
}
