# Forward with Open vSwitch. Each Node needs the kernel module openvswitch, and the image is the
# variant that `seine-lab image --datapath ovs` writes.
datapath: ovs
ovs:
  bridgeName: br-int
  # Replace a Node's switch only when its Pod is deleted, as after a drain.
  updateStrategy:
    type: OnDelete
