apiVersion: diengine.opendilab.org/v1alpha1
kind: DIJob
metadata: {name: poles}
spec:
  cleanPodPolicy: All
  volumes:
  - {name: memory, emptyDir: {medium: Memory}}
  - {name: work, persistentVolumeClaim: {claimName: work}}
  coordinator:
    template:
      spec:
        containers:
        - image: lab/ding:1
          volumeMounts: [{name: work, mountPath: /work}]
          command: [bash, -c]
          args:
          - |
            touch ran
            cat <<EOF > poles.py
            main_config = dict(env=dict(collector_env_num=2), policy=dict(nstep=2))
            create_config = dict(env=dict(type="cartpole"), policy=dict(type="dqn_command"))
            request = dict(collectors=dict(replicas=2), learners=dict(replicas=1, gpus="0"))
            system_config = dict(coordinator=dict(operator_server=dict(init_replicas_request=request)))
            EOF
            ding -m dist --module config -c poles.py -s 7
  learner:
    template:
      spec:
        containers:
        - image: lab/ding:1
          resources: {requests: {cpu: 2, memory: 3Gi}}
          volumeMounts: [{name: work, mountPath: /work}, {name: memory, mountPath: /dev/shm}]
