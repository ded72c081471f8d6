// RUN: parcomp-opt %s | parcomp-opt | filecheck %s
// RUN: parcomp-opt %s --print-op-generic | parcomp-opt | filecheck %s

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK{LITERAL}: %x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}
  func.func @main(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    // CHECK: dist.all_reduce %x over [2:2] reduce max : (tensor<2x8xf32>) -> tensor<2x8xf32>
    %0 = dist.all_reduce %x over [2:2] reduce max : (tensor<2x8xf32>) -> tensor<2x8xf32>
    // CHECK-NEXT: dist.all_gather %x over [4:1] dim 0 : (tensor<2x8xf32>) -> tensor<8x8xf32>
    %1 = dist.all_gather %x over [4:1] dim 0 : (tensor<2x8xf32>) -> tensor<8x8xf32>
    // CHECK-NEXT: dist.reduce_scatter %x over [4:1] dim 1 : (tensor<2x8xf32>) -> tensor<2x2xf32>
    %2 = dist.reduce_scatter %x over [4:1] dim 1 : (tensor<2x8xf32>) -> tensor<2x2xf32>
    // CHECK-NEXT: dist.all_to_all %x over [4:1] gather 0 split 1 : (tensor<2x8xf32>) -> tensor<8x2xf32>
    %3 = dist.all_to_all %x over [4:1] gather 0 split 1 : (tensor<2x8xf32>) -> tensor<8x2xf32>
    // CHECK-NEXT: dist.permute %x over [4:1] to [4:1] shift 1 : (tensor<2x8xf32>) -> tensor<2x8xf32>
    %4 = dist.permute %x over [4:1] to [4:1] shift 1 : (tensor<2x8xf32>) -> tensor<2x8xf32>
    // CHECK-NEXT{LITERAL}: dist.exchange %x whole [8, 8] source [[4:1], []] target [[2:1], [2:2]] :
    %5 = dist.exchange %x whole [8, 8] source [[4:1], []] target [[2:1], [2:2]] : (tensor<2x8xf32>) -> tensor<4x4xf32>
    // CHECK-NEXT: dist.slice %x over [2:1] dim 1 : (tensor<2x8xf32>) -> tensor<2x4xf32>
    %6 = dist.slice %x over [2:1] dim 1 : (tensor<2x8xf32>) -> tensor<2x4xf32>
    // CHECK-NEXT: dist.offset over [4:1] step 2 : () -> tensor<i32>
    %7 = dist.offset over [4:1] step 2 : () -> tensor<i32>
    // CHECK-NEXT{LITERAL}: source #dist.layout<[[], []] partial sum [4:1]> target #dist.layout<[[], []]>
    %8 = dist.reshard %1 whole [8, 8] source #dist.layout<[[], []] partial sum [4:1]> target #dist.layout<[[], []]> : (tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return
  }
}
