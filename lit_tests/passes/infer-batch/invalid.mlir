// RUN: parcomp-opt %s -p infer-batch --split-input-file --verify-diagnostics | filecheck %s

// CHECK: argument 'x' has nn.batch_dim = 2, but {{.*}} has no such dim; use one from 0 to 1
func.func @main(%x: tensor<8x16xf32> {nn.batch_dim = 2}) -> tensor<8x16xf32> {
  func.return %x : tensor<8x16xf32>
}

// -----

// CHECK: argument 'x' has nn.batch_dim = 1, but the role "batch" means dim 0; give it the role "data"
func.func @main(%x: tensor<8x16xf32> {nn.role = "batch", nn.batch_dim = 1}) -> tensor<8x16xf32> {
  func.return %x : tensor<8x16xf32>
}
