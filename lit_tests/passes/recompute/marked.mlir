// RUN: parcomp-opt %s -p recompute | filecheck %s

// Marked ops are replayed once, just before their first backward reader, from what is kept.
// CHECK:      %kept = nn.exp %x :
// CHECK-NEXT: %a = nn.sin %kept :
// CHECK-NEXT: %b = nn.cos %a :
// CHECK-NEXT: %early = nn.neg %x
// CHECK-NEXT: %a$replay = nn.sin %kept {{.*}}phase backward replays a
// CHECK-NEXT: %b$replay = nn.cos %a$replay
// CHECK-NEXT: %first = nn.mul %early, %b$replay
// CHECK-NEXT: %second = nn.mul %first, %a$replay
// CHECK-NEXT: func.return %b, %second
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %kept = nn.exp %x : (tensor<4xf32>) -> tensor<4xf32>
  %a = nn.sin %kept recompute true : (tensor<4xf32>) -> tensor<4xf32>
  %b = nn.cos %a recompute true : (tensor<4xf32>) -> tensor<4xf32>
  %early = nn.neg %x phase backward : (tensor<4xf32>) -> tensor<4xf32>
  %first = nn.mul %early, %b phase backward : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %second = nn.mul %first, %a phase backward : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  func.return %b, %second : tensor<4xf32>, tensor<4xf32>
}
