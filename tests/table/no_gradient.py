"""Ops with floats on both sides that get no gradient, and why."""

_REASONS = {
    "its output is piecewise constant": """
        RandomPoissonV2 StatelessRandomPoisson StatefulRandomBinomial StatelessRandomBinomial
        SampleDistortedBoundingBox SampleDistortedBoundingBoxV2 StatelessSampleDistortedBoundingBox
    """,
    "its inputs are shapes, bounds or bookkeeping, whose declared dtypes allow floats": """
        NonDeterministicInts StatefulStandardNormalV2 StatefulTruncatedNormal StatefulUniform
        StatefulUniformFullInt StatefulUniformInt TensorArrayGradV3 TensorArrayGradWithShape
        StackPushV2
    """,
    "it reinterprets bits, and asking for its gradient raises": "Bitcast",
    "it reads data, and its float inputs only stand in for what is missing": """
        DecodeCSV ParseExample ParseExampleV2 ParseSingleExample ParseSequenceExample
        ParseSequenceExampleV2 ParseSingleSequenceExample LoadAndRemapMatrix
    """,
    "it calls a function, which TensorFlow differentiates op by op": """
        PartitionedCall StatefulPartitionedCall
    """,
    "it batches requests for serving, and asking for its gradient raises": "BatchFunction",
    "`tf.distribute` emits it, and attaches a gradient where there is one": """
        CollectiveAllToAllV2 CollectiveAllToAllV3 CollectiveBcastSend CollectiveBcastSendV2
        CollectiveGather CollectiveGatherV2 CollectiveReduce CollectiveReduceScatterV2
        CollectiveReduceV2 CollectiveReduceV3
    """,
    "it is a debugger's probe or an optimizer's step, and no loss depends on it": """
        Copy CopyHost DebugIdentity DebugIdentityV3 DebugNumericSummary DebugNumericSummaryV2
        SdcaOptimizer SdcaOptimizerV2
    """,
    "only `tf.raw_ops` reaches it, and asking for its gradient raises": """
        AudioSpectrogram Mfcc Batch Unbatch UnbatchGrad BlockLSTMGrad BlockLSTMGradV2 GRUBlockCell
        GRUBlockCellGrad LSTMBlockCell LSTMBlockCellGrad CheckPinned CholeskyGrad For InplaceAdd
        InplaceSub InplaceUpdate KmeansPlusPlusInitialization NearestNeighbors MapDefun RemoteCall
        SymbolicGradient TensorMapLookup
    """,
}
WITHOUT_GRADIENT = {op: reason for reason, ops in _REASONS.items() for op in ops.split()}
