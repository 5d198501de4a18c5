# For rayjob.yaml. From the repository's root: make wheel && docker build -f deploy/Dockerfile .
FROM rayproject/ray:2.61.0-py311
COPY dist/ wheels/
RUN pip install --no-cache-dir 'ray[data,default,train]==2.61.0' 'tensorflow[and-cuda]==2.22.0' \
    keras==3.16.0 wheels/raydist-0.1.0-py3-none-any.whl scikit-learn
COPY jobs/ jobs/
